"""The suites that time one op at a time, against its peers and its hardware floor."""
