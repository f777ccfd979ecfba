"""Works out the shapes and dtypes of a call's results."""
