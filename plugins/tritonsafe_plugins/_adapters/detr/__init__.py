"""The matchers of transformers, rfdetr and the checkouts, and finding the last."""
