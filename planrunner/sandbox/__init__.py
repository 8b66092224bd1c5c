"""The PE simulator and the Bolt stand-in. Only `planrunner demo` and the tests use them."""
