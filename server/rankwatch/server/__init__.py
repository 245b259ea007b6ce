"""The service: ingest, live jobs, storage, alerts, API and pages."""
