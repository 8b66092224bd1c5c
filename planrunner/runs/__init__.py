"""The use cases. Every front door calls these, and nothing below them."""
