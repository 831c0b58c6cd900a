"""Records an agent from inside its process: takes snapshots, and hands them to the worker."""
