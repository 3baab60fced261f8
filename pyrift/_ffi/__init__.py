"""librift as Python reaches it: loading, the runtime, memory and forks."""
