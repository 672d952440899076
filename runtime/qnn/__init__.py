"""Where Qualcomm's libraries are on this machine. The backend itself is `backends.qnn`."""
