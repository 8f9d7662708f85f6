"""The stretch between the client and the schedulers."""
