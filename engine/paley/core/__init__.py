"""The engine: its assembly from options, and its step loop."""
