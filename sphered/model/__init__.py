"""The data that sphered's processes share. Other packages may use every module.

- `spec` and `parse` say what a job asks for, and `paths` has the rules for its paths.
- `status` and `record` are what a job reports, and `errors` has the error that ends it.
- `protocol` has the messages between sphered and SPE hosts, and `requests` those from drivers.
- `config` is sphered's config file, and `retries` says how long a job waits for a slave.
"""
