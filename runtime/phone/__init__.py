"""Runs a bundle on an Android phone, over adb."""
