"""Pictures of the DAG."""
