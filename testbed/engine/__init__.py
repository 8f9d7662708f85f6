"""One replica's decode loop: the clock, the scheduler, spans of steps and beam search."""
