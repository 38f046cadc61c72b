#!/bin/sh
# Serve accounts payable, submit its invoices, and print links that sign its people in. Ctrl-C stops it.
set -eu
app=$(dirname "$0")/payable.py

link() {
  perdure token --link --expires 7d --user "$@"
}

perdure dev "$app" | while IFS= read -r line; do
  case $line in
    Inbox*) ;; # this one is for an operator, who cannot approve a payment
    Try*)
      python "$app"
      printf '\nTwo of the invoices need two people from finance. Each appears once the model has read it.\n\n'
      printf 'Inbox, as kim\n%s\n\n' "$(link kim --role finance --role operator)"
      printf 'Inbox, as lee (open it in a private window)\n%s\n\n' "$(link lee --role finance)"
      printf 'Chat, as sam of acme\n%s&next=/chat\n\n' "$(link sam --tenant acme)"
      ;;
    *) printf '%s\n' "$line" ;;
  esac
done
