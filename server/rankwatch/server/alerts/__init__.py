"""Webhooks: where they go, what they say, and their delivery from the outbox."""
