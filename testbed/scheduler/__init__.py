"""Our scheduler: requests, the queue, the running batch, policies, forks and beams."""
