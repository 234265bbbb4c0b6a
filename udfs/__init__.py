"""The applications that come with Sphere, written on `sphered.api` and `sphered.udf` alone.

Each module or package here is one application, and `app = "NAME"` in a spec runs its `main`.
"""
