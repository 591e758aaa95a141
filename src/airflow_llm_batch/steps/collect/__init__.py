"""From rows and answers to typed results."""
