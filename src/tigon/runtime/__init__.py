"""What every op stands on: device facts, the launch gate, argument checks and shared kernel pieces."""
