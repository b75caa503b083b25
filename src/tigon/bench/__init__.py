"""Times ops and training steps beside their floors and their peers."""
