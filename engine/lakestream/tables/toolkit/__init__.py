"""What any sink, built in or not, may import beside `lakestream.tables.sink`."""
