"""Any phone's CPU, through XNNPACK."""
