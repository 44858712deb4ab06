"""Starting and stopping several loaders together, and the pools of fetchers that feed nets."""
