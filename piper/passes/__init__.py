"""Derives the DAG from a strategy: where weights lie, which communication follows, and what orders bind."""
