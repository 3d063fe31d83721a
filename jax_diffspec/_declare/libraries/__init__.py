"""What is known of other libraries' classes. None of them is imported."""
