"""What the SDK, the gateway and the commands share: submitting and reading jobs, inspecting the fleet."""
