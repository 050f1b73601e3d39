"""Tables of events: CSV files whose columns hold labels, counted or summed into a tensor."""
