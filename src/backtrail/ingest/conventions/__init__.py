"""One module for each way of describing an agent in span attributes: see `facts.Convention`."""
