"""Notices what the user changes after capture, cheaply enough to look before every step."""
