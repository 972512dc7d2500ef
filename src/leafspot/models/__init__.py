"""The LightningModules. They learn about data only through `dataset.info`."""
