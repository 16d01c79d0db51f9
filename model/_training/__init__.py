"""What the commands do: read files, train, predict and embed."""
