"""Jaxprs as flat equations and models as named leaves, with the rewrites that the other folders share."""
