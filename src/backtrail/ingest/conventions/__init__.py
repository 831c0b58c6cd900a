"""Has one module for each way of describing an agent in span attributes: see `attributes.Convention`."""
