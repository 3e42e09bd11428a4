"""Where `wait_for` was first released. It is now `piper.frontends.wait_for`."""

from piper.frontends.util.arrays import wait_for

__all__ = ["wait_for"]
