# An evaluation that starts cheaply: awk -f trial.awk SEED MEDIAN_SECONDS A B C D
# It sleeps for a log-normal time with a sigma of 0.8, and scores a wavy bowl.
BEGIN {
    srand(ARGV[1] + 0)
    slept = ARGV[2] * exp(0.8 * sqrt(-2 * log(1 - rand())) * cos(6.2831853 * rand()))
    if (slept > 0) system(sprintf("exec sleep %.3f", slept))
    for (i = 3; i < ARGC; i++) score += 0.1 * cos(12 * ARGV[i]) - (ARGV[i] - i / 9) ^ 2
    printf "{\"score\": %.6f, \"slept\": %.3f}\n", score, slept
}
