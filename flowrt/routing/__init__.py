"""The state machine that moves documents through a flow. No socket, clock or process."""
