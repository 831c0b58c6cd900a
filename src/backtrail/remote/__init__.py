"""The sink of an agent on another host: a queue on disk, and a thread that sends it to the server."""
