"""Where one array may move. Nothing here knows of trees."""
