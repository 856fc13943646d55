"""What surrounds a call: torch's private names, the thread's settings, and workers."""
