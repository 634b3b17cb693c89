"""Sockets and TLS within fixed memory, for every port that a role serves."""
