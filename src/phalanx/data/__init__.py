"""Reading files, agreeing on one encoding, and dealing rows among parties."""
