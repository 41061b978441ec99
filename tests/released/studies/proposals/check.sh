read -r value < value.txt
echo "evaluate $value $1" >> "$STARTS"
echo "{\"score\": $value.0$(($1 % 10))}"
