"""What the history of a run says, and the page that shows it."""
