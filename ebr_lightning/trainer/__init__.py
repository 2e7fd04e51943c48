"""The glue between penalties and Lightning's Trainer."""
