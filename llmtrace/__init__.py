"""See where each LLM call's time goes, and put a limit on it."""
