"""Pictures of networks, fits and certificates, and the page that holds them."""
