"""All of the SQL. Each function takes a connection, and none commits."""
