"""The files and folders that exist only in the mount. The handlers use `views.VirtualInodes`."""
