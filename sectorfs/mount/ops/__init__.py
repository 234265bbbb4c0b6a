"""The handlers of the kernel's requests, in classes by subject.

A handler is a method with the name and the arguments of pyfuse3's operation. It may raise
`SectorError`, whose errno goes to the program. The daemon uses only `assembly.build_handlers`.
"""
