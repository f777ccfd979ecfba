"""Defines the ops of a package in the dispatcher, and keeps track of each load."""
