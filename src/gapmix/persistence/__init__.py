"""Save and load fitted estimators as zip files of JSON and arrays."""
