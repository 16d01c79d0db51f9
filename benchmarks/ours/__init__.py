"""The sides that run this project. Each public function prepares one, in its own process."""
