"""Sockets, TLS and HTTP connections within fixed memory, for every port that a role serves."""
