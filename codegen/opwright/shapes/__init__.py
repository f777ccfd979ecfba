"""Works out the shapes of results from `infer_meta`. Sizes may be symbolic."""
