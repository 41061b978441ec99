echo "evaluate $*" >> "$STARTS"
y=${2%.*}
if [ "$1,$y" = 0,3 ]; then
    echo "the mixture did not set" >&2
    exit 1
fi
echo "score: $((50 - ($1 - 3) * ($1 - 3) - (y - 2) * (y - 2))).$(($3 % 97))"
echo "cost: $(($1 + y + 1)).$(($3 % 89))"
